from tests.support.jobs import LASTGOOD, launcher, line_of, wait_for

SCRIPT = """
    import pathlib, time
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader

    def save_checkpoint():
        time.sleep(4)

    def score():
        end = time.time() + 4
        while time.time() < end:
            pass

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
    for step, x in enumerate(DataLoader(torch.randn(64, 4), batch_size=4)):
        if step == 6:
            if dist.get_rank() == 0:
                save_checkpoint()
                score()
            dist.barrier()
        while step == 3 and dist.get_rank() == 1 and not pathlib.Path("go").exists(): time.sleep(0.2)  # fails
        model(x).sum().backward()
"""


def test_a_stall_names_the_holder_and_a_checkpoint_or_evaluation_raises_no_alarm(space):
    script = space.write(SCRIPT)
    flags = ("--stall-seconds", "2")
    job = space.start(*LASTGOOD, "run", *flags, "--", *launcher(2), script, env={"GLOO_SOCKET_IFNAME": "lo"})
    wait_for(lambda: list(space.state.glob("incidents/*/record.json")), "the incident", 200)
    (space.cwd / "go").touch()
    errors = job.communicate()[1]
    assert job.returncode == 0, errors
    found = space.incident()
    assert (found["family"], found["rank"], found["step"], found["victims"]) == ("stall", 1, 3, [0])
    assert f'train.py", line {line_of(script)} in' in found["stacks"]["1"]
    assert "in backward" in found["stacks"]["0"]
    assert "rank 1 stalled" in errors
