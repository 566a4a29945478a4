"""`python -m MODULE ...`, forked from a server that has imported the large libraries.

Importing them takes most of a short command's time. The server imports nothing of dgfreq's, so a
command still has a process of its own, with the caller's folder, environment and streams.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys

LIBRARIES = "torch._dynamo timm pandas sklearn.linear_model scipy.stats matplotlib.figure".split()
# Python or the libraries read these as they start.
READ_AT_START = ("PYTHON", "HF_", "OMP_", "LC_")


def read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_START)}


def become(words, folder, environment, streams):
    """Turn this process into the one that the client asks for."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.chdir(folder)
    is_alike = read_at_start(environment) == read_at_start(os.environ)
    if words[:1] != ["-m"] or not is_alike:
        os.execve(sys.executable, [sys.executable, *words], environment)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    sys.path[0], sys.argv, sys.orig_argv = folder, words[1:], [sys.executable, *words]
    runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    sys.exit()


def answer(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    request = json.loads(connection.makefile().readline())
    if not (child := os.fork()):
        connection.close()
        become(*request, streams)
    with contextlib.suppress(OSError):
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def serve(descriptor):
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=descriptor)
    while True:
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                answer(connection)


def ask(address, words):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b" "], [0, 1, 2])
        connection.sendall(json.dumps([words, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        status = int(connection.recv(16))
    if status < 0:
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(int(sys.argv[2]))
    ask(sys.argv[1], sys.argv[2:])
