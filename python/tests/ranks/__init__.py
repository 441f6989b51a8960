"""What each rank of a test runs. Every rank makes all the ranks' inputs, and so the answers."""

import functools
import os

import tilewright as tw


def say(text):
    os.write(1, f"{text}\n".encode())


def on_team(function):
    """Gives it a team. With `per_host`, only that many neighbours share memory."""

    @functools.wraps(function)
    def run(per_host=None, stage_bytes=None):
        rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK", "0")))
        host = per_host and str(rank // per_host)
        team = tw.dist.Team.from_env(300, stage_bytes=stage_bytes, host=host)
        assert per_host is None or team.spans_hosts == (per_host < team.size)
        function(team)
        say(f"<rank {team.rank} of {team.size} passed>")

    return run
