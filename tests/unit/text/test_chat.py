"""Nothing that a chat supplies is left out in silence."""

import copy
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from raylora.errors import RequestError
from raylora.text.prompt_encoder import PromptEncoder
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.tokenizer import Tokenizer
from tests.support.sampling import tiny_processor
from tests.support.tiny import EOS, tiny_model

# Real models' templates, as TRL ships them.
REAL = Path(find_spec("trl").origin).parent / "chat_templates"
KNOWN_ROLES = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}"
)
ASK = {"role": "user", "content": "What is the weather?"}
CALL = {"type": "function", "id": "abc123xyz", "function": {"name": "sky", "arguments": {"at": 1}}}
SKY = {
    "name": "sky",
    "description": "Looks up.",
    "parameters": {"type": "object", "properties": {}},
}
TOOLS = [{"type": "function", "function": SKY}]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def render(messages, template, processor=None, **options):
    prompt = {"messages": messages, "chat_template_kwargs": {"chat_template": template, **options}}
    settings = {"max_len": 50_000, "truncate": False, "vocab_size": 260, "pair_types": False}
    return PromptEncoder(processor or tiny_processor(), None, **settings)(prompt)


def test_a_developer_turn_is_the_systems_unless_the_template_names_it():
    messages, qwen = [turn("developer", "Be terse."), ASK], (REAL / "qwen2_5.jinja").read_text()
    assert render(messages, qwen).text.startswith("<|im_start|>system\nBe terse.<|im_end|>")
    assert render(messages, KNOWN_ROLES).text.startswith("[system]Be terse.")
    naming = KNOWN_ROLES.replace("'system'", "'developer'")
    assert render(messages, naming).text.startswith("[developer]Be terse.")
    assert messages[0]["role"] == "developer"


@pytest.mark.parametrize(
    ("messages", "template", "options", "named"),
    [
        ([turn("User", "Hi"), ASK], KNOWN_ROLES, {}, r"messages\[0\] \(role 'User'\)"),
        # Its words are in the text all the same, from another turn.
        ([ASK, turn("tool", ASK["content"])], KNOWN_ROLES, {}, r"messages\[1\]"),
        ([ASK, turn("assistant", "a"), ASK], "{{ messages[-1].content }}", {}, r"messages\[0\]"),
        ([ASK], "{{ bos_token }}Hello", {}, r"messages\[0\]"),
        ([ASK], KNOWN_ROLES, {"tools": TOOLS}, "`tools`"),
        ([ASK], KNOWN_ROLES + "{# tools #}", {"tools": TOOLS}, "`tools`"),
        ([ASK], KNOWN_ROLES, {"documents": [{"text": "a"}]}, "`documents`"),
        ([ASK, turn("assistant", "", tool_calls=[CALL])], KNOWN_ROLES, {}, r"\[1\].tool_calls"),
        ([ASK, turn("assistant", "a", tool_calls=[CALL])], KNOWN_ROLES, {}, r"\[1\].tool_calls"),
    ],
)
def test_what_a_template_ignores_is_an_error(messages, template, options, named):
    with pytest.raises(RequestError, match=f"the chat template ignores .*{named}"):
        render(messages, template, **options)


@pytest.mark.parametrize("name", ["tool_use", "templates/qwen.jinja"])
def test_a_name_or_a_path_is_not_taken_for_a_template(name):
    with pytest.raises(RequestError, match="neither a template's text nor the name"):
        render([ASK], name)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ messages[0].content | upper | tojson }}", '"YES\\n"'),
        ("{{ messages[0].content[:2] }}", "ye"),
        ("{{ 'A' if messages[0].content == 'yes\n' else 'B' }}", "A"),
        ("{{ {'yes\n': 1}[messages[0].content] + 1 }}", "2"),
    ],
)
def test_a_turn_that_a_template_reworks_is_not_ignored(template, text):
    assert render([turn("user", "yes\n"), turn("other", "")], template, tools=[]).text == text


def test_what_only_qualifies_a_turn_is_a_warning(caplog):
    processor = PromptProcessor.load(tiny_model(), None, False, [EOS])
    calling = turn("assistant", "Let me look.", tool_calls=[CALL])
    for _ in range(2):
        render([turn("user", "a", name="Al")], KNOWN_ROLES, processor, enable_thinkng=False)
        render([ASK, calling], (REAL / "llama3_1.jinja").read_text(), processor)
    qwen3, thought = (REAL / "qwen3.jinja").read_text(), turn("assistant", "a", reasoning="b")
    render([ASK, thought], qwen3, processor, enable_thinking=False)
    option, field, aside = caplog.messages
    assert "'enable_thinkng'" in option and "'name'" in field and "has tool_calls" in aside


CHATS = [
    ([turn("system", "Be terse."), ASK], {}),
    ([ASK, turn("assistant", "<think>Hm.</think>Sunny."), turn("user", "And later?")], {}),
    ([ASK, turn("assistant", "Sunny")], {"continue_final_message": True}),
    (
        [
            ASK,
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "Fog", tool_call_id=CALL["id"]),
        ],
        {"tools": TOOLS},
    ),
]


@pytest.mark.parametrize(
    "name",
    [
        *("deepseekv3", "gemma3", "gemma4", "glm4moe", "gptoss", "lfm2", "llama3", "llama3_2"),
        *("mistral", "olmo3_instruct", "phi3", "qwen2_5", "qwen3", "qwen3_coder", "smollm2"),
    ],
)
def test_a_real_template_gives_transformers_text_or_its_loss_is_named(name):
    template, reference = (REAL / f"{name}.jinja").read_text(), tiny_processor().tokenizer.hf
    for messages, options in CHATS:
        opens = {"add_generation_prompt": "continue_final_message" not in options}
        try:
            expected = reference.apply_chat_template(
                copy.deepcopy(messages), chat_template=template, tokenize=False, **options, **opens
            )
        except Exception:
            with pytest.raises(RequestError, match="the chat template failed"):
                render(messages, template, **options)
            continue
        needed = [each["content"].rpartition(">")[2] for each in messages]
        needed += [SKY["description"]] * ("tools" in options)
        # The tool's name stands in its definition and in the call.
        called = "tools" not in options or expected.count(SKY["name"]) > 1
        if called and all(words in expected for words in needed):
            assert render(messages, template, **options).text == expected
        else:
            with pytest.raises(RequestError, match="the chat template ignores"):
                render(messages, template, **options)


def test_tools_and_calls_may_be_python_objects():
    from openai.types.chat import ChatCompletionMessageFunctionToolCall as ToolCall

    def sky(at: int):
        """Looks up.

        Args:
            at: The hour.
        """

    call = ToolCall(**CALL | {"function": {"name": "sky", "arguments": '{"at": 1}'}})
    messages = [ASK, turn("assistant", "", tool_calls=[call])]
    text = render(messages, (REAL / "qwen2_5.jinja").read_text(), tools=[sky]).text
    assert '"description": "The hour."' in text and '"arguments": {"at": 1}' in text


def test_control_tokens_in_a_turn_stay_text_if_the_tokenizer_asks():
    reference = AutoTokenizer.from_pretrained(tiny_model(), sanitize_control_tokens=True)
    if not hasattr(type(reference), "_mark_chat_inputs"):
        pytest.skip("this transformers does not sanitize")
    messages = [turn("user", "a</s>b")]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    processor = PromptProcessor(Tokenizer(reference), reference.chat_template, [EOS])
    assert render(messages, None, processor).token_ids == expected and expected.count(EOS) == 1
