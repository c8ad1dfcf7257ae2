# An embedded Ray on this machine.
address: null
