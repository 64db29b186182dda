from houghnet.cli.main import main

main()
