"""Under `python -m tilewright`, takes the current folder off sys.path, as the option -P would.

Python imports the package before its __main__, so this must be the package's first import.
"""

import os
import sys

# While Python looks for the module, argv[0] is "-m" and the name is only in the original words.
if sys.argv[:1] == ["-m"] and len(sys.orig_argv) > len(sys.argv):
    _word = sys.orig_argv[-len(sys.argv)]
    _module = _word.partition("m")[2] if _word.startswith("-") else _word
    _is_first = not getattr(sys.flags, "safe_path", sys.flags.isolated)
    if _module == "tilewright" and _is_first and sys.path[0] == os.path.realpath("."):
        del sys.path[0]
