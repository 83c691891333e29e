import random

from tunewright import Demonstration, Example
from tunewright.chat.template import load_template
from tunewright.train.encoding import LONGEST_MEASURED, Draft, RowEncoder, tokenised, weighted_rows
from tunewright.train.options import SftOptions


def test_rows_that_wait_for_their_step_are_those_that_would_be_made_at_once(tiny_model, caplog):
    template, draw = load_template(str(tiny_model)), random.Random(0)

    def turn(role, **more):
        return {
            "role": role,
            "content": draw.choice("aé中") * draw.choice([1, 2, 3, 4, 5, 6, 30, 150]),
            **more,
        }

    shown = {}
    for number in range(500):
        earlier = [turn("user"), turn("assistant", weight=draw.choice([0, 1]))] * (number % 5 == 0)
        shown[str(number)] = Demonstration(
            [*earlier, turn("user"), turn("assistant", weight=int(number % 50 > 0))]
        )
        if number % 3:
            shown[str(number)].messages[-1].pop("weight")
    examples = [Example(id) for id in shown]

    def encode(rows):
        caplog.clear()
        return RowEncoder(rows, bool, "answer", "").encode(
            examples, 4096, SftOptions(max_tokens=128)
        ), caplog.messages

    eager, warned = encode(lambda e: weighted_rows(template, shown[e.id]))
    lazy, also_warned = encode(lambda e: Draft([shown[e.id]], lambda: weighted_rows(template, shown[e.id])))
    assert LONGEST_MEASURED < len(tokenised(lazy)) < len(lazy) - 100
    assert len(warned) == 3 and also_warned == warned
    assert repr(list(lazy.items())) == repr(list(eager.items()))
