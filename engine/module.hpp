#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/container/modulelist.h>

#include <towline/engine/offload/blocks.hpp>
#include <towline/engine/offload/streamer.hpp>

// These functions adapt a torch::nn::Module to the engine. They are inline, so that only programs
// that use modules pay for compiling the modules' headers.

namespace towline {

inline ModelState state_of(const torch::nn::Module& module) {
  return {module.named_parameters().pairs(), module.named_buffers().pairs()};
}

/// Returns the paths of the module's repeated blocks.
inline std::vector<std::string> blocks_of(const torch::nn::Module& module) {
  std::vector<ModuleInfo> modules;
  for (const auto& item : module.named_modules("", false)) {
    const torch::nn::Module& child = *item.value();
    if (child.as<torch::nn::ModuleList>() == nullptr && !child.parameters().empty()) {
      modules.push_back({item.key(), child.name()});
    }
  }
  return find_blocks(modules);
}

/// Makes a Streamer for `module`. It finds the repeated blocks unless `options` lists them.
inline Streamer offload(const torch::nn::Module& module, OffloadOptions options = {}) {
  if (options.blocks.empty()) options.blocks = blocks_of(module);
  return {state_of(module), options};
}

}  // namespace towline
