"""A plugin that breaks the second rank's read of one name, halfway."""

import towline

NAME = "fails-on-one-rank"


def install():
    from sglang.srt.runtime_context import get_parallel

    whole = towline.Weights.items

    def items(weights):
        for number, named in enumerate(whole(weights)):
            if weights.name == NAME and number == 10 and get_parallel().tp_rank == 1:
                raise towline.ConnectionError("the link broke")
            yield named

    towline.Weights.items = items
