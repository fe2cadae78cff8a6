// ik_llama.cpp's parameter structs change often, so they are filled in against its own header.

#include <cstdio>
#include <cstring>

#include "llama.h"

static void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static ggml_type type_named(const char *name) {
    for (int index = 0; index < GGML_TYPE_COUNT; index++) {
        const char *known = ggml_type_name(ggml_type(index));
        if (known && !strcmp(known, name)) return ggml_type(index);
    }
    GGML_ABORT("no type is named %s", name);
}

extern "C" llama_model *load_model(const char *path, bool repack, bool merge_qkv) {
    llama_log_set(log_errors, nullptr);
    llama_backend_init();
    llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 0;
    params.repack_tensors = repack;
    params.merge_qkv = merge_qkv;
    return llama_model_load_from_file(path, params);
}

extern "C" llama_context *new_context(llama_model *model, int sequences, int length, int threads,
                                      bool flash_attention, const char *keys, const char *values) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = sequences * length;
    params.n_seq_max = sequences;
    params.n_threads = params.n_threads_batch = threads;
    params.flash_attn = flash_attention;
    params.type_k = type_named(keys);
    params.type_v = type_named(values);
    return llama_init_from_model(model, params);
}
