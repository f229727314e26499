prefix: Vulkan
nodes: [render]
auto_slots: 4
args: [-ngl, "99"]
build:
  pin: upstream
  cmake:
    GGML_VULKAN: "ON"
