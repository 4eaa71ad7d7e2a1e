from flashstream.cli.app import main

main()
