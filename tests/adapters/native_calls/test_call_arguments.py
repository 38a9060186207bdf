import sys

from nbcancel.adapters.native_calls import call_arguments


def test_the_arguments_of_a_call_can_be_read_on_this_python():
    seen = []

    def key(_):
        seen.append(call_arguments.addresses(sys._getframe(1)))

    items = [1]
    assert (seen, max(items, key=key))[0][0] >= {id(max), id(items), id(key)}
    assert id(seen) not in seen[0]
