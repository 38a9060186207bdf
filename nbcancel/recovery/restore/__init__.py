"""The participants that bring the user's own things through a recovery, or name what is lost.

The rule: what worked before works again. Failing that, a ``Loss`` says what to do, and using the
thing raises at once. It never hangs and never gives a wrong answer.
"""
