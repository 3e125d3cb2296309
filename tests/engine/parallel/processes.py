"""Looking at the processes that a test has started."""

import contextlib
import ipaddress
import time

import psutil

SECONDS_TO_NOTICE = 30


def workers_of(llm):
    return workers_behind(llm._factory.runtime.engine._executor)


def workers_behind(executor):
    return [psutil.Process(child.process.pid) for child in executor._workers.processes._children]


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def wait_until(condition, seconds=SECONDS_TO_NOTICE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def listening_addresses(processes):
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {each.laddr.ip for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN}
    return {str(getattr(ipaddress.ip_address(each), "ipv4_mapped", None) or each) for each in found}
