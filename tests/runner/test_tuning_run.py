def test_tune_runs_its_own_jobs_through_hydra_and_can_be_resumed(lab):
    (lab.folder / "ours.py").write_text("import scripted\nOurs = lambda config, shortlist: scripted.Scripted()")
    scripted = "provider.gemmexp._target_=ours.Ours", "provider.gemmexp.config=one"
    assert lab.main("tune", "-m", *scripted, "variant=layer", "m=1,2", "compile_ahead=0") == 1
    assert "no config was timed" in lab.err and "(job 2 of 2)" in lab.err
    assert lab.statuses("variant", "m", "device") == {("matmul", m, "Test GPU"): "ok" for m in (1, 2)}
    lab.calls()
    assert lab.main("tune", "resume=last") == 1
    assert "no config was timed" in lab.err and not lab.calls()
