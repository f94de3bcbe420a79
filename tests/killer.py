"""Run the command, and act just before each change that it makes to its folder.

killer.py FOLDER copy COPIES WORD...   copies the folder as a kill at that moment would leave it
killer.py FOLDER kill NUMBER WORD...   is killed at the moment of that number
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from jaxscvi import cli

CHANGES = {"open", "os.rename", "os.link", "os.symlink", "os.remove", "os.mkdir", "os.rmdir"}
folder, action, target, *words = sys.argv[1:]
moments, busy = itertools.count(), []


def before(event, arguments):
    reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if busy or reads or event not in CHANGES or folder not in str(arguments):
        return
    busy.append(moment := next(moments))
    if action == "copy":
        shutil.copytree(folder, Path(target) / str(moment), symlinks=True)
    elif moment == int(target):
        os.kill(os.getpid(), signal.SIGKILL)
    busy.clear()


sys.addaudithook(before)
cli.main(words)
