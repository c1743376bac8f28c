c10d_sources = [
  '__init__.py',
  'backend.py',
  'callbacks.py',
  'collectives.py',
  'errors.py',
  'gpu_messages.py',
  'gpu_queue.py',
  'heaps.py',
  'host_queue.py',
  'mailbox.py',
  'member.py',
  'message.py',
  'methods.py',
  'process_group.py',
  'reductions.py',
  'short_forms.py',
  'tensors.py',
  'transfers.py',
  'work.py',
]

foreach name : c10d_sources
  python_package += fs.copyfile(name)
endforeach
if get_option('wheel')
  python.install_sources(c10d_sources, subdir: 'userbuffers/_c10d')
endif
