// The few calls of PJRT's C API that training needs: compile, copy to the device, run, and copy back.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <future>
#include <stdexcept>
#include <string>
#include <vector>

#include "pjrt_c_api.h"

// Every function takes one struct, which begins with its own size.
#define PJRT_CALL(function, ...) \
  Call(#function, api_->function, function##_Args{function##_Args_STRUCT_SIZE, __VA_ARGS__})

constexpr int kOldestMinorVersion = 29;  // the oldest that JAX itself loads

class Device {
 public:
  explicit Device(const std::string& plugin) {
    void* library = dlopen(plugin.c_str(), RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
    auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
    if (!get_api) throw std::runtime_error(plugin + " is no PJRT plugin");
    api_ = get_api();
    RequireVersion(plugin);
    PJRT_CALL(PJRT_Plugin_Initialize, nullptr);
    client_ = PJRT_CALL(PJRT_Client_Create, nullptr).client;
    device_ = PJRT_CALL(PJRT_Client_AddressableDevices, nullptr, client_).addressable_devices[0];
  }

  PJRT_LoadedExecutable* Compile(std::string module) {
    const PJRT_Program program{PJRT_Program_STRUCT_SIZE, nullptr, module.data(), module.size(), "mlir", 4};
    // A serialized CompileOptionsProto that asks for one replica and one partition.
    const std::string options = "\x1a\x04\x20\x01\x28\x01";
    return PJRT_CALL(PJRT_Client_Compile, nullptr, client_, &program, options.data(), options.size()).executable;
  }

  PJRT_Buffer* Upload(const char* bytes, PJRT_Buffer_Type type, const std::vector<int64_t>& shape) {
    const auto done = PJRT_CALL(PJRT_Client_BufferFromHostBuffer, nullptr, client_, bytes, type, shape.data(),
                                shape.size(), nullptr, 0, PJRT_HostBufferSemantics_kImmutableOnlyDuringCall, device_);
    Await(done.done_with_host_buffer);
    return done.buffer;
  }

  // Frees the arguments, of which the module has used up those that it marks as reusable.
  std::vector<PJRT_Buffer*> Run(PJRT_LoadedExecutable* program, std::vector<PJRT_Buffer*> arguments, size_t count) {
    std::vector<PJRT_Buffer*> results(count);
    PJRT_Buffer **argument_list = arguments.data(), **result_list = results.data();
    PJRT_ExecuteOptions options{PJRT_ExecuteOptions_STRUCT_SIZE};
    PJRT_Event* done = nullptr;
    PJRT_CALL(PJRT_LoadedExecutable_Execute, nullptr, program, &options, &argument_list, 1, arguments.size(),
              &result_list, &done);
    Await(done);
    for (PJRT_Buffer* argument : arguments) Free(argument);
    return results;
  }

  std::string Download(PJRT_Buffer* buffer, size_t rank, size_t size) {
    std::vector<int64_t> row_major;  // a device may keep a tensor in another order
    while (rank) row_major.push_back(--rank);
    PJRT_Buffer_MemoryLayout layout{PJRT_Buffer_MemoryLayout_STRUCT_SIZE};
    layout.tiled = {PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE, nullptr, row_major.data(), row_major.size()};
    layout.type = PJRT_Buffer_MemoryLayout_Type_Tiled;
    std::string bytes(size, '\0');
    Await(PJRT_CALL(PJRT_Buffer_ToHostBuffer, nullptr, buffer, &layout, bytes.data(), size).event);
    return bytes;
  }

  void Free(PJRT_Buffer* buffer) { PJRT_CALL(PJRT_Buffer_Destroy, nullptr, buffer); }

 private:
  // Within a major version, the table of functions and their structs only grow at their ends.
  void RequireVersion(const std::string& plugin) {
    const PJRT_Api_Version& version = api_->pjrt_api_version;
    if (version.major_version != PJRT_API_MAJOR || version.minor_version < kOldestMinorVersion)
      throw std::runtime_error(plugin + " has version " + std::to_string(version.major_version) + "." +
                               std::to_string(version.minor_version) + " of PJRT's API, and this program needs " +
                               std::to_string(PJRT_API_MAJOR) + "." + std::to_string(kOldestMinorVersion) +
                               " or a later minor version");
  }

  template <typename Args>
  Args Call(const std::string& name, PJRT_Error* (*function)(Args*), Args args) {
    if (!function) throw std::runtime_error("the plugin lacks " + name);
    Check(function(&args));
    return args;
  }

  void Check(PJRT_Error* error) {
    if (!error) return;
    PJRT_Error_Message_Args message{PJRT_Error_Message_Args_STRUCT_SIZE, nullptr, error};
    api_->PJRT_Error_Message(&message);
    throw std::runtime_error(std::string(message.message, message.message_size));
  }

  // Not PJRT_Event_Await, which IREE's plugin lacks. The callback may come at once, or on another thread.
  void Await(PJRT_Event* event) {
    auto* promise = new std::promise<PJRT_Error*>;
    std::future<PJRT_Error*> outcome = promise->get_future();
    PJRT_Event_OnReadyCallback callback = [](PJRT_Error* error, void* argument) {
      auto* promise = static_cast<std::promise<PJRT_Error*>*>(argument);
      promise->set_value(error);
      delete promise;
    };
    PJRT_CALL(PJRT_Event_OnReady, nullptr, event, callback, promise);
    Check(outcome.get());
    PJRT_CALL(PJRT_Event_Destroy, nullptr, event);
  }

  const PJRT_Api* api_;
  PJRT_Client* client_;
  PJRT_Device* device_;
};
