// Calls a handler as XLA does for a GPU, with the structs of XLA's own header.
#include <cstring>

#include "xla/ffi/api/c_api.h"

static char message[512];

static XLA_FFI_Error* make_error(XLA_FFI_Error_Create_Args* args) {
  strncpy(message, args->message, sizeof message - 1);
  return (XLA_FFI_Error*)message;
}

static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = args->ctx;
  return args->struct_size < XLA_FFI_Stream_Get_Args_STRUCT_SIZE ? (XLA_FFI_Error*)"short" : nullptr;
}

// Returns null, or the message of the handler's error.
extern "C" void* execute(XLA_FFI_Handler* handler, const char* site, void* stream, void** addresses,
                         int arguments, int results) {
  XLA_FFI_Buffer buffers[32] = {};
  void* items[32];
  for (int i = 0; i < arguments + results; ++i) buffers[i].data = addresses[i], items[i] = buffers + i;
  XLA_FFI_Api api = {};
  api.XLA_FFI_Error_Create = make_error, api.XLA_FFI_Stream_Get = get_stream;
  XLA_FFI_ByteSpan text = {site, strlen(site)};
  XLA_FFI_AttrType kind = XLA_FFI_AttrType_STRING;
  void* attribute = &text;
  XLA_FFI_CallFrame frame = {};
  frame.api = &api, frame.ctx = (XLA_FFI_ExecutionContext*)stream;
  frame.args.size = arguments, frame.args.args = items;
  frame.rets.size = results, frame.rets.rets = items + arguments;
  frame.attrs.size = 1, frame.attrs.types = &kind, frame.attrs.attrs = &attribute;
  return handler(&frame);
}
