from beliefrl.cli.main import main

main()
