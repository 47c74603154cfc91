"""The shortcut in transformers' import."""

import json
import os
import subprocess
import sys

PROGRAM = """
import json, sys, transformers
from pipeline.recipes.huggingface.imports import share_source_scan
if sys.argv[1] == "shared":
    share_source_scan()
opened = []
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
import transformers.models
print(json.dumps([sum("modeling_" in path for path in opened), transformers.models._class_to_module]))
"""


def imported(how):
    environment = os.environ | {"PYTHONHASHSEED": "0"}
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, how], env=environment))


def test_the_models_are_not_read_twice_and_the_same_classes_are_found():
    reads, classes = imported("shared")
    assert reads == 0
    assert "BertModel" in classes
    assert classes == imported("plain")[1]
