from fusion.cli.main import run

run()
