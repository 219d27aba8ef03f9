"""Lists the ways in which a model can be given a version, for tests that must hold on each."""

import pytest

import towline


def by_pull(pool, name, model, **options):
    pool.pull(name, into=model, **options)


def by_reload(pool, name, model, **options):
    towline.Reloader(model, **options).reload(pool[name])


def by_staged_reload(pool, name, model, **options):
    by_reload(pool, name, model, staged=True, **options)


def by_offload(pool, name, model, **options):
    towline.offload(model, pool[name], **options)


def by_update(pool, name, model, **options):
    towline.offload(model, publish=(pool, "before"), **options).update(pool[name])


IN_PLACE = [by_reload, by_staged_reload, by_update]
OFF_META = [by_pull, by_offload]
on_every_path = pytest.mark.parametrize("load", [*OFF_META, *IN_PLACE])
