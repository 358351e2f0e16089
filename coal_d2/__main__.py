from coal_d2.cli.main import main

main()
