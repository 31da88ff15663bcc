"""`EnginePool`: engines that outlive a call, and adapters that come from memory."""
