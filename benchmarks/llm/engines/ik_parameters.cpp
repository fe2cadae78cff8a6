// ik_llama.cpp's parameter structs change often, so they are filled in against its own header.

#include <cstdio>

#include "llama.h"

static void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

extern "C" llama_model *load_model(const char *path, bool repack) {
    llama_log_set(log_errors, nullptr);
    llama_backend_init();
    llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 0;
    params.repack_tensors = repack;
    return llama_model_load_from_file(path, params);
}

extern "C" llama_context *new_context(llama_model *model, int sequences, int length, int threads,
                                      bool flash_attention, bool q8_cache) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = sequences * length;
    params.n_seq_max = sequences;
    params.n_threads = params.n_threads_batch = threads;
    params.flash_attn = flash_attention;
    if (q8_cache) params.type_k = params.type_v = GGML_TYPE_Q8_0;
    return llama_init_from_model(model, params);
}
