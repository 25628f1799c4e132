"""Random requests, aborts and pauses, as clients and a router make them."""

import collections
import json
import random
import re
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from tools.engines.sglang.rig.scenarios import text


def run(cluster, count, longest=90, slow=False, seed=0):
    """Counts how the requests ended and what they went through. A slow server gets fewer clients
    and pauses, or it would do little but prefill retracted requests again."""
    seen, done = collections.Counter(), threading.Event()

    def client(number):
        chance, rid = random.Random(f"{seed}/{number}"), f"r{number:04}."
        prompt = text(chance.randrange(6), longest)[: chance.choice([3, 17, longest - 9, longest])]
        if seen["lost"] or any(server.stopped for server in cluster.servers):
            return
        futures = cluster.send(rid, prompt, new=chance.choice([2, 12, 24]))
        if chance.random() < 0.2 and not wait(futures, chance.expovariate(2))[0]:
            cluster.abort(rid, chance.sample(cluster.servers, 1))
        first = next(iter(wait(futures, return_when=FIRST_COMPLETED)[0]))
        while ending(first.result()) != "length" and wait(futures, 0.5)[1]:
            cluster.abort(rid)  # a router ends the other half
        answer = futures[-1].result()
        seen[ending(answer)] += 1
        for name in ("num_retractions", "spec_verify_ct"):
            seen[name] += answer.get("meta_info", {}).get(name, 0)

    def pauser():
        chance = random.Random(seed)
        while not done.wait(chance.uniform(0.1, 0.8) * (8 if slow else 1)):
            server = chance.choice(cluster.servers)
            # Retracting on a decode server needs a router, to prefill the request again.
            modes = ["in_place", "retract"] if server is cluster.prefill else ["in_place"]
            with server.paused(chance.choice(modes)):
                done.wait(0.1)
            seen["pauses"] += 1

    with ThreadPoolExecutor(3 if slow else 9) as threads:
        pausing = threads.submit(pauser)
        try:
            list(threads.map(client, range(count)))
        finally:
            done.set()
        pausing.result()
    return seen


def ending(answer):
    if "lost" in answer:
        return "lost"
    return answer["meta_info"]["finish_reason"]["type"] if "meta_info" in answer else "error"


def books_when_idle(server):
    """The tree's units as SGLang and as kvpool have them, and the holders, for each rank."""
    ranks = server.options.get("tp_size", 1) * server.options.get("pp_size", 1)
    (server.folder / "compare").touch()
    server.until(lambda: server.log.count(": books {") == ranks)
    return [json.loads(line) for line in re.findall(r": books (\{.*)", server.log)]
