"""Runs contenders' work on request, one JSON line each way, in whichever Python started it."""

import gc
import importlib
import json
import os
import sys
from typing import Any

from bench.compare.work import Case, Work


def serve(request: dict[str, Any], works: dict[str, Work]) -> Any:
    name = request.get("contender", "")
    if request["do"] == "prepare":
        try:
            contender = importlib.import_module(f"bench.compare.contenders.{name}_")
        except ModuleNotFoundError as error:
            return {"missing": error.name}
        make = getattr(contender, request["case"]["work"], None)
        work = make(Case(**request["case"])) if make else None
        if work is None:
            return None
        works[name] = work
        return {"note": work.note}
    if request["do"] == "run":
        return [works[name].run(request["count"]) for _ in range(request["times"])]
    works.clear()
    return gc.collect()


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what an engine prints is no reply
    works: dict[str, Work] = {}
    gc.disable()  # its pauses would count against the peers, who make far more objects
    for line in sys.stdin:
        print(json.dumps(serve(json.loads(line), works)), file=replies, flush=True)
    os._exit(0)  # some engines complain at length on the way out


if __name__ == "__main__":
    main()
