import cpu_sglang  # noqa: F401  It must be the first to import SGLang.
