from fetchsafe.cli.main import run

run()
