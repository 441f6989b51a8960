#pragma once

#include "ggml-backend.h"

namespace tilewright::ggml {

/// The plug-in's one device.
ggml_backend_dev_t device();

/// Makes a back end, which computes graphs on the device. Returns null if it cannot.
ggml_backend_t make_backend();

/// These take a back end from `make_backend`.
void set_threads(ggml_backend_t backend, int threads);
void set_abort_callback(ggml_backend_t backend, ggml_abort_callback callback, void* data);

}  // namespace tilewright::ggml
