#pragma once

#include "simulated/fabric/model.hpp"

// These functions are the data paths of the modelled devices. `ibv_open_device` installs one in
// each context, and the verbs' inline functions then call it on the poster's thread.

namespace towline::test::fabric {

/// Installs the data path of a null host, which takes no lock but that of the completion queue.
void install_null_data_path(ibv_context_ops& operations);
/// Installs the data path that hands requests to the `Carrier`.
void install_modelled_data_path(ibv_context_ops& operations);

/// Ends a queue pair's oldest request. The caller holds the lock.
void complete(Model& model, ModelPair& pair, ibv_wc_status status);
/// Puts a queue pair in the error state, and flushes its requests. The caller holds the lock.
void flush(Model& model, ModelPair& pair);

}  // namespace towline::test::fabric
