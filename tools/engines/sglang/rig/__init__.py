"""SGLang on a CPU, for tests and benchmarks: engines, whole servers, and faults to put in them.

The folder above must have no `__init__.py`. Without one, the installed `sglang` wins even where
`tools/engines` is first on the path, as it is for a script in that folder.
"""
