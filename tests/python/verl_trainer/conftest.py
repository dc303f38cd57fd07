import inspect

import jobs


def pytest_pyfunc_call(pyfuncitem):
    """Each test gets a process in which the plug-in is not yet imported, so only its configuration can turn it on."""
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    jobs.run(jobs.Job(lambda _: test(**arguments), distributed=False))
    return True
