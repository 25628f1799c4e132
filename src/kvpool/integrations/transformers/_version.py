"""Refuses an untested transformers, whose minor releases change what a cache must answer."""

import transformers
from packaging.specifiers import SpecifierSet

TESTED = ">=5.17,<5.28"

if not SpecifierSet(TESTED).contains(transformers.__version__, prereleases=True):
    raise ImportError(
        f"kvpool.integrations.transformers needs transformers{TESTED}, got "
        f"{transformers.__version__}, with which it is untested and may give wrong tokens: "
        f"pip install 'transformers{TESTED}'"
    )
