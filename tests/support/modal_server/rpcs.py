"""The requests that the SDK makes. Each method returns the fields of its reply."""

import asyncio
import hashlib
import time
from importlib.metadata import PackageNotFoundError

from grpclib import GRPCError, Status
from modal_proto import api_pb2 as api

from tests.support.modal_server import images
from tests.support.modal_server.containers import Call
from tests.support.modal_server.workspace import new_id

BLOCK_BYTES = 8 * 2**20
HEARTBEAT_HOLD_S = 14
BUILDER_VERSION = "2026.10"


class Rpcs:
    def __init__(self, workspace, headers):
        self.workspace = workspace
        self.container = workspace.containers.get(headers.get("x-container"))
        if not self.container and headers.get("x-modal-token-secret") != "as-test":
            raise GRPCError(Status.UNAUTHENTICATED, "Token not found")

    async def _nothing(self, request):
        return {}

    ClientHello = ContainerHello = AppHeartbeat = AppPublish = TunnelStop = _nothing

    # Apps, and what they are built from

    async def EnvironmentGetOrCreate(self, request):
        settings = {"image_builder_version": BUILDER_VERSION}
        return {"environment_id": "en-main", "metadata": {"name": "main", "settings": settings}}

    async def AppCreate(self, request):
        self.workspace.apps[app_id := new_id("ap")] = request
        return {"app_id": app_id}

    async def AppClientDisconnect(self, request):
        for call in self.workspace.calls:
            if call.app_id == request.app_id and call.app.app_state != api.APP_STATE_DETACHED:
                call.terminate()

    async def ImageGetOrCreate(self, request):
        image, known = request.image, self.workspace.images
        inherited = [step for base in image.base_images for step in known[base.image_id]]
        steps = [*inherited, *image.dockerfile_commands]
        context = self.workspace.mounts.get(image.context_mount_id, ())
        steps += sorted(f"# context {file.filename} {file.sha256_hex}" for file in context)
        image_id = f"im-{hashlib.sha256(repr(steps).encode()).hexdigest()[:12]}"
        try:
            images.distributions(steps)
        except PackageNotFoundError as error:
            failure = {"status": "GENERIC_STATUS_FAILURE", "exception": str(error)}
            return {"image_id": image_id, "result": failure}
        known[image_id] = steps
        return {
            "image_id": image_id,
            "result": {"status": "GENERIC_STATUS_SUCCESS"},
            "metadata": {"image_builder_version": BUILDER_VERSION},
        }

    async def MountBatchedCheckExistence(self, request):
        missing = set(request.sha256_hex_hashes) - self.workspace.blobs.keys()
        return {"missing_sha256_hex_hashes": missing}

    async def MountPutFile(self, request):
        blobs = self.workspace.blobs
        if request.WhichOneof("data_oneof"):
            blobs[request.sha256_hex] = blobs.get(request.data_blob_id, request.data)
        return {"exists": request.sha256_hex in blobs}

    async def MountGetOrCreate(self, request):
        self.workspace.mounts[mount_id := new_id("mo")] = request.files
        return {"mount_id": mount_id, "handle_metadata": {"content_checksum_sha256_hex": mount_id}}

    async def SecretGetOrCreate(self, request):
        name, secrets = request.deployment_name, self.workspace.secrets
        if not name:
            secrets[name := new_id("unnamed")] = dict(request.env_dict)
        if name not in secrets:
            raise GRPCError(Status.NOT_FOUND, f"Secret '{name}' not found")
        return {"secret_id": f"st-{name}"}

    async def FunctionPrecreate(self, request):
        return {"function_id": new_id("fu"), "handle_metadata": {"app_id": request.app_id}}

    async def FunctionCreate(self, request):
        function, function_id = request.function, request.existing_function_id
        self.workspace.functions[function_id] = request.app_id, function
        return {
            "function_id": function_id,
            "function": function,
            "function_data": {"ranked_functions": [{"function": function}]},
            "handle_metadata": {
                "function_name": function.function_name,
                "supported_input_formats": function.supported_input_formats,
                "supported_output_formats": function.supported_output_formats,
            },
        }

    # Calls, as a client sees them

    async def FunctionMap(self, request):
        call = Call(self.workspace, request.function_id, request.pipelined_inputs[0].input)
        self.workspace.calls.append(call)
        call.start()
        return {"function_call_id": call.id, "pipelined_inputs": [{"input_id": call.input_id}]}

    async def FunctionGetOutputs(self, request):
        call = self._call(request)
        if not await _until(lambda: call.result, request.timeout):
            return {"num_unfinished_inputs": 1}
        return {"outputs": [{"result": call.result.result, "data_format": call.result.data_format}]}

    async def FunctionCallCancel(self, request):
        call = self._call(request)
        call.cancelled = True
        if request.terminate_containers or not call.starts:
            call.terminate()

    def _call(self, request):
        return next(call for call in self.workspace.calls if call.id == request.function_call_id)

    async def BlobCreate(self, request):
        blob_id = new_id("bl")
        return {"blob_ids": [blob_id], "upload_urls": {"items": [self._url(blob_id)]}}

    async def BlobGet(self, request):
        return {"download_url": self._url(request.blob_id)}

    def _url(self, blob_id):
        return f"{self.workspace.server.blob_url}/{blob_id}"

    # Calls, as a container sees them

    async def ContainerHeartbeat(self, request):
        call = self.container.call
        if await _until(lambda: call.cancelled, HEARTBEAT_HOLD_S):
            return {"cancel_input_event": {"input_ids": [call.input_id]}}
        return {}

    async def TaskClusterHello(self, request):
        nodes = self.container.call.function._experimental_group_size
        return {
            "cluster_id": "cu-test",
            "cluster_rank": self.container.rank,
            "container_ips": ["::1"] * nodes,
            "container_ipv4_ips": ["127.0.0.1"] * nodes,
        }

    async def ClusterGet(self, request):
        call = self.container.call
        await _until(lambda: call.starts and self.container in call.starts[-1], HEARTBEAT_HOLD_S)
        return {"cluster": {"task_ids": [container.id for container in call.starts[-1]]}}

    async def TunnelStart(self, request):
        return {"host": "tunnel.invalid", "port": 443}

    async def FunctionGetInputs(self, request):
        call = self.container.call
        if self.container.has_input:
            return {"inputs": [{"kill_switch": True}]}
        self.container.has_input = True
        item = {"input_id": call.input_id, "input": call.input, "function_call_id": call.id}
        return {"inputs": [item]}

    async def FunctionPutOutputs(self, request):
        self._report(request.outputs[0])

    async def TaskResult(self, request):
        self._report(api.FunctionPutOutputsItem(result=request.result))

    def _report(self, output):
        if self.container.rank == 0:  # the other nodes' results reach nobody
            self.container.call.result = self.container.call.result or output

    # Volumes

    async def VolumeGetOrCreate(self, request):
        name = _named(request, self.workspace.volumes, "Volume")
        self.workspace.volume(name)
        return {"volume_id": f"vo-{name}", "metadata": {"name": name}}

    async def VolumeCommit(self, request):
        self.container.views[request.volume_id].commit()

    async def VolumeReload(self, request):
        view = self.container.views[request.volume_id]
        if self.container.holds_open(view.folder):
            message = "there are open files preventing the operation"
            raise GRPCError(Status.FAILED_PRECONDITION, message)
        view.reload()

    async def VolumeListFiles(self, request):
        top = self._existing(request)
        paths = [top] if top.is_file() else top.glob("**/*" if request.recursive else "*")
        return {
            "entries": [
                {
                    "path": str(path.relative_to(self._volume(request).folder)),
                    "type": "DIRECTORY" if path.is_dir() else "FILE",
                    "mtime": int(path.stat().st_mtime),
                    "size": path.stat().st_size,
                }
                for path in paths
            ]
        }

    async def VolumeGetFile2(self, request):
        content, urls = self._existing(request).read_bytes(), []
        self.workspace.downloads.append(request.path)
        for start in range(0, len(content), BLOCK_BYTES):
            block = content[start : start + BLOCK_BYTES]
            self.workspace.blobs[blob_id := hashlib.sha256(block).hexdigest()] = block
            urls.append(self._url(blob_id))
        return {"get_urls": urls, "size": len(content), "len": len(content)}

    async def VolumePutFiles(self, request):
        volume = self._volume(request)
        for file in request.files:
            if request.disallow_overwrite_existing_files and volume.path(file.filename).exists():
                raise GRPCError(Status.ALREADY_EXISTS, f"{file.filename} already exists")
            volume.write(file.filename, self.workspace.blobs[file.sha256_hex])

    async def VolumeRemoveFile(self, request):
        if self._existing(request).is_dir() and not request.recursive:
            raise GRPCError(Status.INVALID_ARGUMENT, f"{request.path} is a directory")
        self._volume(request).remove(request.path)

    def _volume(self, request):
        return self.workspace.volumes[request.volume_id.removeprefix("vo-")]

    def _existing(self, request):
        path = self._volume(request).path(request.path)
        if not path.exists():
            raise GRPCError(Status.NOT_FOUND, f"No such file or directory: {request.path}")
        return path

    # Dicts

    async def DictGetOrCreate(self, request):
        name = _named(request, self.workspace.dicts, "Dict")
        self.workspace.dicts.setdefault(name, {})
        return {"dict_id": f"di-{name}"}

    async def DictGet(self, request):
        entries = self._dict(request)
        return {"found": request.key in entries, "value": entries.get(request.key)}

    async def DictUpdate(self, request):
        entries, (update,) = self._dict(request), request.updates
        created = update.key not in entries
        if created or not request.if_not_exists:
            entries[update.key] = update.value
        return {"created": created}

    def _dict(self, request):
        return self.workspace.dicts[request.dict_id.removeprefix("di-")]


def _named(request, existing, kind):
    name = request.deployment_name
    may_create = request.object_creation_type == api.OBJECT_CREATION_TYPE_CREATE_IF_MISSING
    if name not in existing and not may_create:
        raise GRPCError(Status.NOT_FOUND, f"{kind} '{name}' not found")
    return name


async def _until(condition, timeout_s):
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return condition()
