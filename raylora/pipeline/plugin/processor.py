"""The config and its processor. Importing this module registers them with `ray.data.llm`."""

import logging
from collections.abc import Mapping
from typing import Any

from ray.data import Dataset
from ray.data.llm import Processor, vLLMEngineProcessorConfig

from raylora.pipeline import ray_internals
from raylora.pipeline.infer import add_stage
from raylora.pipeline.plugin.rows import (
    LoRAEngineProcessorActor,
    RowFunction,
    with_postprocess,
    with_preprocess,
)
from raylora.pipeline.plugin.settings import read_config, stage_options
from raylora.requests import IMAGE_COLUMNS, IMAGE_SETTINGS_COLUMN, INPUT_COLUMNS, MEDIA_DATA_COLUMNS


class LoRAEngineProcessorConfig(vLLMEngineProcessorConfig):
    """Takes `vLLMEngineProcessorConfig`'s fields, and three of `raylora.infer`'s arguments.

    `build_processor` refuses, by name, any setting that raylora cannot honour.
    """

    lora_modules: dict[Any, Any] | None = None
    require_adapter: bool = False
    group_by_adapter: bool | None = None
    # Earlier Rays' switches. A row's images are read with or without them.
    has_image: bool = False
    prepare_image_stage: Any = False


class LoRAEngineProcessor(Processor):
    def __init__(
        self,
        config: LoRAEngineProcessorConfig,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        preprocess: RowFunction | None = None,
        postprocess: RowFunction | None = None,
        preprocess_map_kwargs: dict[str, Any] | None = None,
        postprocess_map_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._stage, self._pipeline = read_config(config, chat_template_kwargs)
        self._switches = {
            name: stage_options(config, name) is not None
            for name in ("chat_template_stage", "detokenize_stage")
        }
        super().__init__(config, [], None, None, preprocess_map_kwargs, postprocess_map_kwargs)
        # Ray's own wrappers nest each row in one column. Here columns stay columns.
        self.preprocess = preprocess and with_preprocess(preprocess)
        self.postprocess = postprocess and with_postprocess(
            postprocess, self._stage.task.generates, config.should_continue_on_error
        )

    def __call__(self, dataset: Dataset) -> Dataset:
        # Ray's builder starts Ray in the config's environment, so these functions count on it.
        shared = {"runtime_env": self.config.runtime_env} if self.config.runtime_env else {}
        if self.preprocess is not None:
            dataset = dataset.map(self.preprocess, **shared | self.preprocess_map_kwargs)
        dataset = add_stage(
            dataset, LoRAEngineProcessorActor, self._stage, self._pipeline, **self._switches
        )
        if self.postprocess is not None:
            dataset = dataset.map(self.postprocess, **shared | self.postprocess_map_kwargs)
        return dataset

    def log_input_column_names(self) -> None:
        names = (*INPUT_COLUMNS, *IMAGE_COLUMNS, *MEDIA_DATA_COLUMNS, IMAGE_SETTINGS_COLUMN)
        logging.getLogger("ray.data").info(
            "raylora reads these input columns: %s", ", ".join(names)
        )


ray_internals.register_processor(LoRAEngineProcessorConfig, LoRAEngineProcessor)
