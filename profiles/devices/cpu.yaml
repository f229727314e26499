prefix: none
auto_slots: 4
args: [-ngl, "0"]
why:
  -ngl: Keeps every layer on the CPU.
build:
  pin: upstream
