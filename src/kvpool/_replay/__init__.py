"""`kvpool replay`: a reference scheduler on the public API, and the harness that drives it.

Read and copy `scheduler.py`, `request.py`, `batch.py` and `prefixes.py`; for several processes,
`ranks.py` and `disaggregated.py`. Nothing here is meant to be imported.
"""
