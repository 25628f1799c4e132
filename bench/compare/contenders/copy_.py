"""The ceiling for a backup: the same bytes as one contiguous copy each way, by torch."""

import torch

from bench.compare.work import Case, Turns, Work, looped


def backup_restore(case: Case) -> Work:
    on_gpu = case.device != "cpu"
    near = torch.ones(case.copied_bytes, dtype=torch.uint8, device=case.device)
    far = torch.ones(case.copied_bytes, dtype=torch.uint8, pin_memory=on_gpu)

    def loop(turns: Turns) -> None:
        for _ in turns:
            far.copy_(near, non_blocking=True)
            near.copy_(far, non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize(case.device)

    return looped(loop)
