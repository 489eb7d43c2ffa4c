"""`hunt` searches set-ups and scenarios for faults, and `replay` runs one of its cases again.

`setups.py` and `drawing.py` choose what to try, starting from `corpus.py`, and `trial.py` runs it
under the other commands' judges. `search.py` joins those, and hands each failure to `settling.py`,
which makes it small by `shrinking.py`. `journal.py` holds all that they have done.
`case.py` is the stored format, and `drafts.py` writes the files beside a case.
"""
