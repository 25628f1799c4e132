"""The ceiling for a backup: the same bytes as one contiguous copy each way, by torch."""

import torch

from bench.compare.work import Case, Turns, Work, looped


def host_hit(case: Case) -> Work:
    return backup_restore(case, saves=False)


def copier_save(case: Case) -> Work:
    return backup_restore(case, loads=False)


copier_load, copier_mirror = host_hit, copier_save


def backup_restore(case: Case, *, saves: bool = True, loads: bool = True) -> Work:
    on_gpu = case.device != "cpu"
    near = torch.ones(case.copied_bytes, dtype=torch.uint8, device=case.device)
    far = torch.ones(case.copied_bytes, dtype=torch.uint8, pin_memory=on_gpu)

    def loop(turns: Turns) -> None:
        for _ in turns:
            if saves:
                far.copy_(near, non_blocking=True)
            if loads:
                near.copy_(far, non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize(case.device)

    return looped(loop)
