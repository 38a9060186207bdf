"""Runs a share of one of CPython's test modules, and writes each test's outcome to a file.

Usage: cpython_runner.py on|off MODULE SHARE SHARES OUTPUT [TEST_ID ...]
"""

import json
import sys
import unittest


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def run(module, share, shares, only):
    tests = list(flatten(unittest.defaultTestLoader.loadTestsFromName(module)))[share::shares]
    tests = [test for test in tests if not only or test.id() in only]
    outcomes = {test.id(): ["passed", ""] for test in tests}
    result = unittest.TestResult()
    unittest.TestSuite(tests).run(result)
    for outcome in ("skipped", "failures", "errors"):
        for test, detail in getattr(result, outcome):
            outcomes[getattr(test, "test_case", test).id()] = [outcome, detail]
    return outcomes


def main(hooks, module, share, shares, output, *only):
    arguments = module, int(share), int(shares), only
    if hooks == "on":
        import nbcancel
        from nbcancel.adapters.processes import child_process_group

        with nbcancel.Session() as session:
            child_process_group.start()
            outcomes = session.run(run, *arguments)
    else:
        outcomes = run(*arguments)
    with open(output, "w") as file:
        json.dump(outcomes, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
