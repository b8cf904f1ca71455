from kvhome.cli.main import main

main()
