"""A continuous-batching engine on kvpool, with prefix reuse, retraction and aborts.

python examples/engine.py ["a question" ...]
"""

import argparse
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpool
from kvpool.integrations.transformers import PagedModel


@dataclass(eq=False)
class Request:
    owner: kvpool.Owner  # holds all of its memory; `owner.reason` says why it ended
    prompt: list[int]
    max_new: int
    output: list[int] = field(default_factory=list)
    leases: tuple[Any, ...] = ()  # while it runs: a sequence for each KV pool, then any state
    backup: kvpool.Backup | None = None  # while it is retracted
    capture: kvpool.StateLease | None = None  # the state after the pass in flight, to be cached
    reused: int = 0
    retractions: int = 0

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    @property
    def done(self) -> int:
        """The tokens that the model has seen."""
        return self.leases[0].committed


class Engine:
    """Greedy decoding. Between two steps a forward pass is in flight, under a pin."""

    def __init__(
        self,
        model: Any,
        *,
        pages: int,
        page_size: int = 16,
        slots: int = 16,
        chunk_pages: int = 16,
        host_bytes: int = 1 << 28,
        stop: Collection[int] = (),
        strict: bool | None = None,
    ) -> None:
        self.ledger = kvpool.Ledger(strict=strict)
        self.paged = PagedModel(self.ledger, model, pages=pages, page_size=page_size, slots=slots)
        self.host = kvpool.BackupStore(self.ledger, capacity_bytes=host_bytes)
        self.prefixes = kvpool.PrefixCache(*self.paged.pools, host=self.host)
        self.page_size, self.chunk, self.stop = page_size, chunk_pages * page_size, stop
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.flight: tuple[kvpool.Pin, list[Request], int, torch.Tensor] | None = None

    def submit(self, id: str | int, prompt: list[int], max_new: int) -> Request:
        if not prompt or max_new < 1:
            raise ValueError(f"expected a prompt and max_new >= 1, got {prompt} and {max_new}")
        self.waiting.append(Request(self.ledger.owner(id), list(prompt), max_new))
        return self.waiting[-1]

    def abort(self, request: Request, reason: object = "aborted") -> None:
        """The same whether it is waiting, retracted, in flight or already finished."""
        request.owner.retire(reason)

    def run(self) -> None:
        while self.waiting or self.running:
            self.step()

    def step(self) -> None:
        self.collect()
        self.waiting = deque(r for r in self.waiting if not r.owner.ended)
        self.running = [r for r in self.running if not r.owner.ended]
        self.ledger.check(live=[r.owner for r in (*self.waiting, *self.running)])
        if self.waiting and not self._prefilling():
            self._admit(self.waiting[0])
        while self.running:
            # One chunk of one prompt, or else one token of every request.
            batch = self._prefilling()[:1] or list(self.running)
            new = self._next_tokens(batch[0])
            try:
                # Sequences and states, all of them or none.
                self.ledger.extend([lease for r in batch for lease in r.leases], new)
            except kvpool.PoolExhaustedError as error:
                if len(self.running) > 1:
                    self.retract(self.running[-1])
                elif not self._drop_a_backup():
                    self.running.pop().owner.retire(error)
            else:
                self._launch(batch, new)
                break

    def collect(self) -> None:
        """Takes the result of the pass in flight, if there is one."""
        if self.flight is None:
            return
        (pin, batch, new, sampled), self.flight = self.flight, None
        with pin:
            tokens = sampled.tolist()  # waits for the device
            self.ledger.commit([lease for r in batch for lease in r.leases], new)
        for request, token in zip(batch, tokens, strict=True):
            if request.owner.ended:  # aborted in flight: its memory came back with the pin
                continue
            if request.done % self.page_size == 0:
                self._share(request, new)
            if request.done == len(request.tokens):
                request.output.append(token)
                if token in self.stop or len(request.output) == request.max_new:
                    request.owner.retire("finished")

    def retract(self, request: Request, *, keep_shared: bool = True) -> None:
        """Moves a running request to the host and to the front of the queue."""
        self.collect()
        if request.owner.ended:
            return
        self.running.remove(request)
        self.waiting.appendleft(request)
        try:
            request.backup = self.host.save(request.owner, keep_shared=keep_shared)
        except kvpool.PoolExhaustedError:  # the host is full too: it will be computed again
            for lease in request.leases:
                lease.release()
        request.leases = ()
        request.retractions += 1

    def sleep(self) -> None:
        """Until `ledger.wake()`, the pools' memory is somebody else's. Requests go on after it."""
        self.collect()
        while self._drop_a_backup():
            pass
        for request in reversed(list(self.running)):
            self.retract(request, keep_shared=False)
        self.ledger.sleep(keep_host_cache=True)  # the weights will be the same

    def _drop_a_backup(self) -> bool:
        """Frees the pages that one backup keeps on the device. Its request is computed again."""
        for request in reversed(self.waiting):
            if request.backup is not None and not request.owner.ended and request.backup.kept:
                request.backup.release()
                request.backup = None
                return True
        return False

    def _admit(self, request: Request) -> None:
        pages = len(request.tokens) // self.page_size + 1
        if self.running and any(kv.available < pages for kv in self.paged.kv):
            return
        try:
            if request.backup is not None:
                request.leases, request.backup = request.backup.restore(), None
            else:
                request.leases = self.prefixes.match(request.owner, request.tokens)
                request.reused += request.done
        except kvpool.PoolExhaustedError as error:
            if not self.running and not self._drop_a_backup():  # nobody is left to wait for
                request.owner.retire(error)
        else:
            self.running.append(self.waiting.popleft())

    def _prefilling(self) -> list[Request]:
        return [r for r in self.running if len(r.tokens) - r.done > 1]

    def _next_tokens(self, request: Request) -> int:
        """A state can be cached only where a pass ends, so one ends on the last whole page."""
        length = len(request.tokens)
        whole = (length - 1) // self.page_size * self.page_size
        return min((whole if request.done < whole else length) - request.done, self.chunk)

    def _launch(self, batch: list[Request], new: int) -> None:
        ids = [r.tokens[r.done : r.done + new] for r in batch]
        pin = self.ledger.pin([r.owner for r in batch], "forward")
        try:
            logits = self.paged.forward([r.leases for r in batch], ids, logits_to_keep=1)
        except BaseException as error:
            for request in batch:
                request.owner.retire(error)
            pin.release()
            raise
        self.flight = pin, batch, new, logits[:, -1].argmax(-1)
        for r in batch:
            if self.paged.state and not r.owner.ended and (r.done + new) % self.page_size == 0:
                with suppress(kvpool.PoolExhaustedError):  # no slot to spare for a checkpoint
                    r.capture = r.leases[-1].capture(r.owner)  # queued behind the pass

    def _share(self, request: Request, new: int) -> None:
        checkpoint, request.capture = request.capture, None
        if checkpoint is not None:
            checkpoint.commit(new)  # the pass that it followed has proved valid
        seqs = request.leases[: len(self.paged.kv)]
        self.prefixes.insert(seqs, request.tokens[: request.done], checkpoint=checkpoint)


QUESTIONS = ["What is the capital of France?", "Why is the sky blue?", "Name three fruits."]


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers questions, all at once.")
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--pages", type=int, default=64, help="of 16 tokens; few force retraction")
    parser.add_argument("--max-new", type=int, default=32)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    engine = Engine(model, pages=args.pages, stop={tokenizer.eos_token_id})
    requests = []
    for number, question in enumerate(args.questions):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        requests.append(engine.submit(number, prompt, args.max_new))
    engine.run()
    for question, r in zip(args.questions, requests, strict=True):
        print(f"> {question}\n{tokenizer.decode(r.output, skip_special_tokens=True)}")
        print(f"[{r.owner.reason}; {r.reused} tokens reused, {r.retractions} retractions]\n")


if __name__ == "__main__":
    main()
