"""The words that name a file or a folder as training data, or as held-out data."""

import re

_HUMP = "(?-i:(?<=[a-z])(?=[A-Z]))"  # Where words meet in a name such as myTestSplit.
# A whole word of a name, in any style of joining words. "set" or "data" may follow it, as in "testset".
_WORD = f"(?:(?<![a-z])|{_HUMP})(%s)(?=(set|data)?(?:(?![a-z])|{_HUMP}))"
TRAINING = re.compile(_WORD % "train|training", re.IGNORECASE)
_HELD_OUT_WORD = r"val|valid|validation|test|testing|tst|dev|devel|evals?|evaluation|held[-_]?out|hold[-_]?out"
HELD_OUT = re.compile(_WORD % _HELD_OUT_WORD, re.IGNORECASE)
# A name that says nothing else, such as "val-01-of-02.jsonl".
ONLY_HELD_OUT = re.compile(rf"(split=)?({_HELD_OUT_WORD})([-_.0-9]|of|set|data|split)*(\.\w+){{0,2}}", re.IGNORECASE)
