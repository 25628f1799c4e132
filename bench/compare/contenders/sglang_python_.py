"""Another of SGLang's three radix trees. The fastest counts."""

from bench.compare.contenders.sglang_ import tree_works

hit_from_array, miss_insert_evict = tree_works("python")
