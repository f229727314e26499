prefix: Vulkan
nodes: [render]
auto_slots: 4
args: [-ngl, "99"]
build:
  pin: upstream
  cmake:
    GGML_VULKAN: "ON"
rules: []  # onebit/config/devices.py says what a rule may hold, and hrx.yaml has examples.
