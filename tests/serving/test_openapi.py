import os
import subprocess
import sys

from support.api import action, follow, post
from support.processes import serving

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_schemathesis_finds_no_server_error_and_no_reply_outside_the_schema(tmp_path):
    """Set EXAMPLES for a longer run."""
    with serving(tmp_path) as (api, server):
        # The ids that generated requests hit most.
        api.send(post("0", "0", text="hi"), post("1", "1", repost_of="0"), follow("0", "1"), action("1", "0"))
        run = subprocess.run(
            [
                *(
                    sys.executable,
                    "-m",
                    "schemathesis.cli",
                    "run",
                    str(api.client.base_url.join("/openapi.json")),
                ),
                *("--header", f"Authorization: Bearer {api.key}", "--checks", CHECKS, "--seed", "1"),
                *(
                    "--max-examples",
                    os.environ.get("EXAMPLES", "10"),
                    "--phases",
                    os.environ.get("PHASES", "fuzzing"),
                ),
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stdout[-6000:] + run.stderr
        assert [line for line in server.log() if line["level"] == "error"] == []
