from tunewright import Score
from tunewright_tasks.should_respond import read_action


def letters(completion, target):
    share = sum("a" <= character <= "z" for character in completion) / max(len(completion), 1)
    return Score(share, {"accuracy": read_action(completion) == target})
