"""A chat pays only for the parts of the pipeline that it uses."""

import subprocess
import sys

SCRIPT = """if True:
    import sys
    import flashstream

    def list_imported(*names):
        return [name for name in names if name in sys.modules]

    model = flashstream.load(sys.argv[1], threads=1)
    model.generate("the fox", max_tokens=2).read()
    model.chat("the fox", system="Be brief.", thinking=False, max_tokens=2).read()
    print(list_imported("pydantic", "flashstream.grammar"))
    model.chat("the fox", stop="dog", max_tokens=2).read()
    print(list_imported("pydantic", "fastapi", "flashstream.server", "flashstream.cli"))
"""


def test_only_schema_options_import_pydantic_and_none_imports_the_server(store):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, store()], text=True)
    assert output.splitlines() == ["[]", "['pydantic']"]
