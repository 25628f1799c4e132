"""kvpool again, without the one thing that a case is about."""

from dataclasses import replace

import numpy as np

from bench.compare.contenders import kvpool_, kvpool_cache, kvpool_plans, kvpool_store
from bench.compare.work import Case, Work

read_ids = kvpool_.alloc_release
plan_cost = kvpool_plans.copier_mirror
product_beside_pool = product_beside_copier = kvpool_plans.product


def empty_plan(case: Case) -> Work:
    return kvpool_plans.empty_plan(case, takes=False)


def changing_batch(case: Case) -> Work:
    return kvpool_.changing_batch(case, changes=False)


def hit_from_array(case: Case) -> Work:
    return kvpool_cache.hit_from_array(case, "lru")


def miss_insert_evict(case: Case) -> Work:
    return kvpool_cache.miss_insert_evict(case, "lru")


def mixed_requests(case: Case) -> Work:
    return kvpool_cache.mixed_requests(case, "lru")


def insert_page(case: Case) -> Work:
    return kvpool_cache.insert_page(replace(case, tokens=10_000))


def slowest_prefix(case: Case) -> Work:
    return Work(lambda _: int(np.median(kvpool_cache.request_times(case, salted=False))))


def slowest_salt(case: Case) -> Work:
    return Work(lambda _: int(np.median(kvpool_cache.request_times(case, salted=True))))


def store_holes(case: Case) -> Work:
    return kvpool_store.store_holes(replace(case, pages=case.pages // 100))


def store_age(case: Case) -> Work:
    return kvpool_store.store_age(replace(case, requests=kvpool_store.YOUNG))
