"""`hunt` searches set-ups and scenarios for faults, and `replay` runs one of its cases again.

`setups.py` and `drawing.py` choose what to try, `trial.py` runs it under the other commands'
judges, and `shrinking.py` makes a failure small. `search.py` joins those, and keeps its progress
in `journal.py`. `case.py` is the stored format, and `drafts.py` writes the files beside a case.
"""
