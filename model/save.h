/* Writes models as transformers and PEFT load them. Weights that are not finite are refused. */
#pragma once

#include "model/load.h"

/* Stages model.safetensors and config.json. An adapter is merged into the weights, and the head is saved untied if
 * the adapter has parted it from the embedding. If a weight is too large for fp16, all are saved in fp32. */
bool model_save(const Model *model, DType type, Staging *staging, Error *err);
/* Whether model_save can merge the adapter, if there is one. */
bool model_check_merge(const Model *model, Error *err);
/* Stages adapter_model.safetensors, in fp32 as PEFT keeps it, and adapter_config.json. */
bool adapter_save(const Model *model, const char *base, Staging *staging, Error *err);
/* Stages a safetensors file with the names of the weights that train. */
bool optimizer_state_save(const Model *model, OptimizerState state, const char *name, Staging *staging, Error *err);

/* Stages generation_config.json: that of `folder` if it has one, with each of `eos` among the tokens that end a text.
 * With no folder, or no such file, it is made from the config. */
bool generation_config_save(const Config *config, const char *folder, Ids eos, Staging *staging, Error *err);

/* Removes the keys in which transformers records where it loaded a config or a tokenizer. Gives whether it had any. */
bool drop_local_paths(json_object *config);
/* Stages an object, indented. */
bool staging_write_json(Staging *staging, const char *name, json_object *object, Error *err);
