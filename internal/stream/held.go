package stream

import (
	"slices"
	"sort"
)

// A run is deliveries with consecutive tags and offsets.
type run struct {
	span
	tag         uint64 // of the first
	of          *progress
	redelivered bool
}

func (r *run) endTag() uint64 { return r.tag + uint64(r.size()) }

// clip returns the part of r with tags from one up to another, which must overlap it.
func (r run) clip(from, to uint64) run {
	if end := r.endTag(); to < end {
		r.to -= int64(end - to)
	}
	if from > r.tag {
		r.from, r.tag = r.from+int64(from-r.tag), from
	}
	return r
}

// held is a consumer's unsettled deliveries, by tag.
type held struct {
	runs  []run
	count int64
}

func (h *held) add(r run) {
	h.count += r.size()
	if n := len(h.runs); n > 0 {
		if last := &h.runs[n-1]; last.of == r.of && last.to == r.from && last.endTag() == r.tag && last.redelivered == r.redelivered {
			last.to = r.to
			return
		}
	}
	h.runs = append(h.runs, r)
}

// search returns the index of the first run with that tag or a later one.
func (h *held) search(tag uint64) int {
	if len(h.runs) == 0 || tag < h.runs[0].endTag() {
		return 0
	}
	return sort.Search(len(h.runs), func(i int) bool { return h.runs[i].endTag() > tag })
}

func (h *held) has(tag uint64) bool {
	i := h.search(tag)
	return i < len(h.runs) && h.runs[i].tag <= tag
}

// cut removes the first run of deliveries with tags from one up to another, if there is one.
func (h *held) cut(from, to uint64) (run, bool) {
	i := h.search(from)
	if i == len(h.runs) || h.runs[i].tag >= to {
		return run{}, false
	}
	whole := h.runs[i]
	r := whole.clip(from, to)
	h.count -= r.size()
	switch before, after := r.from > whole.from, r.to < whole.to; {
	case before && after:
		h.runs = slices.Replace(h.runs, i, i+1, whole.clip(0, from), whole.clip(to, whole.endTag()))
	case before:
		h.runs[i].to = r.from
	case after:
		h.runs[i].from, h.runs[i].tag = r.to, to
	case i == 0 && len(h.runs) > 1:
		h.runs = h.runs[1:]
	default:
		h.runs = slices.Delete(h.runs, i, i+1)
	}
	return r, true
}
